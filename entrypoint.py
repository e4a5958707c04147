"""The image's entry point: the Action, or the command line when it is given arguments."""

import os
import signal
import sys

from stillsane.core.process import tune_process

if __name__ == "__main__":
    tune_process()
    # PID 1 ignores SIGTERM unless it has a handler. Forward it as SIGINT, on which asyncio cancels its
    # tasks cleanly. Raising from the handler inside a task would print a traceback.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    if sys.argv[1:]:
        from stillsane.cli import main
        from stillsane.github.action import drop_root_privileges

        drop_root_privileges()
        sys.exit(main())
    else:
        from stillsane.github.action import run_action

        sys.exit(run_action(os.environ))
