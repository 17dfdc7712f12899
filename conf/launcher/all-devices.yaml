# One process for each GPU of this machine, restarted from the last checkpoint after a crash.
_name_: local
processes: auto
max_restarts: 3
