"""Sends the load: the coordinator, which is the Locust master, and its workers.

Importing this package has gevent monkey-patch the process, so it must be imported first.
"""

import logging
import resource
from argparse import Namespace

import locust.env

# Its warnings are about figures that latbench measures better, and faults that the result names.
logging.getLogger("locust").setLevel(logging.ERROR)


def new_environment(user: type[locust.User]) -> locust.env.Environment:
    """Also raises the limit on open files as far as it may, since each request in flight needs a socket."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft_limit = 65536 if hard_limit == resource.RLIM_INFINITY else hard_limit
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft_limit, hard_limit))
    # With no options given, Locust would look for its own configuration files.
    options = Namespace(web_base_path="", tags=None, exclude_tags=None, enable_rebalancing=False, headless=False)
    return locust.env.Environment(user_classes=[user], parsed_options=options, catch_exceptions=False)
