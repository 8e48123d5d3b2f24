"""Lists the skipped tests in pytest's JUnit reports, and fails if any of them needs something other than a GPU."""

import sys
from xml.etree import ElementTree

NEEDS_A_GPU = "needs a CUDA device"  # the reason that tests/conftest.py gives

unexpected = 0
for report in sys.argv[1:]:
    for test in ElementTree.parse(report).iter("testcase"):
        for skip in test.findall("skipped"):
            reason = skip.get("message")
            print(f"skipped {test.get('classname')}::{test.get('name')}: {reason}")
            unexpected += reason != NEEDS_A_GPU
if unexpected:
    sys.exit(f"{unexpected} of these did not need a GPU. In CI, every other test must run.")
