"""What a job needs on a host before any process of it starts.

- A job's *workspace* is its own folder on the host, with a copy of its code and its compiled
  executables (`preparation`). It is removed when the job leaves the host. `job_variables` has the
  environment variables of its processes.
- A *bundle* is the archive of the user's code that `submit` uploaded, named by its SHA-256 *digest*
  (`bundle_cache`, `unpacking`).
- An *environment* is a virtual environment (`environments`) with a job's `requirements`, or with
  what its project's lock file says (`projects`). Its *pins* are the versions that were chosen where
  the job left a choice. One host of a gang, its *resolver*, chooses them for all.
- A job's *outputs* are the files that it creates or changes there. `outputs` copies them to
  storage, and `file_server` reads them, and checkpoints, for users.

Bundles and environments are cached for later jobs, and the least recently used are evicted.
"""
