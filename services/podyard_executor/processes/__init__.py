"""Starting, watching and ending the executor's child processes.

- A *warden* is a small process between the executor and a command. When either of them ends, it
  kills all that the command started (`warden`). A *process tree* is the executor's handle on a
  command under a warden (`process_tree`).
- A *template* is a process that has loaded a job's program, and forks a *child* whenever the
  executor needs a worker, a checkpoint's writer or a compiler. `templates` is the executor's end of
  it, `worker.template` is the process itself, and `forking` is its main loop.
- A *tool process* answers questions for which the executor would have to load JAX or libtpu
  (`tool_process`).

`pipes` reads what these print, `os_user` chooses the user that they run as, and the folder `boot`
is first on their PYTHONPATH. With `stack_dumps`, each says on request what it is doing.
"""
