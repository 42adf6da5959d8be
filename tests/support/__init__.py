"""What the tests, the demo, the soak and the benchmarks share."""

import sys

if sys.version_info < (3, 15):  # noqa: UP036 - an older Python would fail on the syntax of the other modules
    sys.exit("The tests need Python 3.15. Name one, as in: make test PYTHON=python3.15")
