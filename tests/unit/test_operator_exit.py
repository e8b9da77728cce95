"""The operator is told to stop in the middle of a pass. It runs in a process of its own, since that must exit."""

import subprocess
import sys

STOPPED_IN_A_PASS = """
import time
from concurrent.futures import thread
from unittest.mock import Mock
from latbench.kube.history import HISTORY_THREAD
from latbench_operator import __main__ as operator
from latbench_operator.controller.work_queue import WorkQueue

threads, began = WorkQueue(Mock())._threads, []

def one_pass():
    began.append(True)
    while not (threads._shutdown or thread._shutdown):
        time.sleep(0.01)
    HISTORY_THREAD.submit(print, "compared").result()

def run(**_):
    threads.submit(one_pass)
    while not began:
        time.sleep(0.01)

operator.kopf.run = run
operator.Api = operator.await_crds = operator.register_handlers = operator.settings_from_environment = Mock()
operator.main()
"""


def test_a_pass_that_is_under_way_can_still_compare_its_run_with_the_baseline():
    process = subprocess.run([sys.executable, "-c", STOPPED_IN_A_PASS], capture_output=True, text=True)
    assert process.stdout == "compared\n", process.stderr
