"""The snapshot: carries the script's code and values to the workers, and their messages back.

A worker is a fresh process that never runs the script. It imports the user's modules itself, and
then gets each value that the script has changed since its own import of them.

In the script, `shipment.py` makes a snapshot in three steps:

1. `importing.py` reads the texts of the user's modules.
2. `usage.py` decides which values the loading code uses. `values.py` gives each an address.
3. `contents.py` pickles them with the job. `libraries.py` and `configuration.py` add the settings
   of installed libraries.

In a worker, `settling.py` sets each value once its module has been imported. It leaves alone what
belongs to one process (`roles.py`), is set up on first use (`first_use.py`), or is a thread's cache
(`per_thread.py`).

When a pass begins, `changes.py` and `data_files.py` tell whether the workers are out of date.
`reporting.py` sends their logs and warnings back, and `relay.py` delivers them.
"""
