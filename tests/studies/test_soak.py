import contextlib

import psutil
from study_support import soak, versions
from support import wait_for

import regkit


def test_tables_are_the_same_bytes_after_kills():
    def kill(rng, command):
        with contextlib.suppress(psutil.Error):
            family = [own := psutil.Process(command.pid), *own.children(recursive=True)]
            rng.choice([own, *family]).kill()
            return True
        return False

    def wait_for_end(command):
        assert command.poll(200) is not None
        wait_for(lambda: not any(regkit.Run(each).is_active() for each in versions()))
        assert "Traceback" not in command.output

    soak(kill, wait_for_end)
