"""What every long-running Podyard process has, whether it is a control service or an executor.

`process` starts it and gives its exit code, `logs` writes its log lines, and `monitoring` serves
its /metrics and /healthz.
"""
