"""`python -m regkit` is the same program as `regkit`."""

import os
import sys

if __name__ == "__main__":
    # -m puts the working directory on the path, where a plugin could shadow an installed module.
    if not sys.flags.safe_path and sys.path[0] == os.getcwd():
        del sys.path[0]
    from regkit.cli import main

    main()
