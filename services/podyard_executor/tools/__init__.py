"""Tools: short-lived processes that answer a question which needs JAX or libtpu.

The executor and the `podyard` command never load those libraries, because a TPU chip has one owner
and libtpu can crash its process. They start a tool instead.

    check          does this program load, and is it sound?        for `podyard check`
    tpu_compile    does it compile for a TPU, and does it fit?     for `podyard check --compile`
    selftest       do this host's devices add correctly?           for `podyard doctor`
    storage_trial  does this folder take a checkpoint?             for `podyard doctor`
    tpu_probe      where in the pod are this host's chips?         for `hardware.tpu.host`
    tpu_telemetry  how busy and how healthy are they?              for `hardware.tpu.readings`

All are asked in one way. The asker makes a `processes.tool_process.ToolProcess`, the tool passes
one function to `request_loop.serve`, and `common.tool_messages` has the types that go between them.
The exception is `here`, which runs a whole program on the terminal, for `podyard run --here`.
`slice_traffic` is a part of `tpu_compile`, and `pod_trial` is the job of `podyard doctor --pod`.
"""
