"""Too slow for `make test-slurm`. See `make soak-studies`."""

from study_support import edit, soak, write_project
from support import call, wait_for


def test_tables_are_the_same_bytes_after_kills():
    def queue(*options):
        return call(["squeue", "--noheader", "--array", "--format=%i", *options]).split()

    def kill(rng, command):
        if running := queue("--states=RUNNING"):
            call(["scancel", *rng.choice([[], ["--signal=KILL", "--full"]]), rng.choice(running)])
        else:
            command.kill()
        return True

    def wait_for_end(command):
        assert command.poll(600) is not None
        wait_for(lambda: not queue(), 600)

    write_project()
    edit("exp.yaml", "seed: 0\n", "seed: 0\nlauncher: {_name_: slurm, time: 1h}\n")
    soak(kill, wait_for_end, "--wait")
