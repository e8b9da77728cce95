"""The Locust master and workers. Importing this package monkey-patches the process, so it must come first."""

import logging
import resource
from argparse import Namespace

import locust.env

# Its warnings are about figures that latbench measures better, and faults that the result names.
logging.getLogger("locust").setLevel(logging.ERROR)


def new_environment(user: type[locust.User]) -> locust.env.Environment:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (65536 if hard == resource.RLIM_INFINITY else hard, hard))
    # With no options given, Locust would look for its own configuration files.
    options = Namespace(web_base_path="", tags=None, exclude_tags=None, enable_rebalancing=False, headless=False)
    return locust.env.Environment(user_classes=[user], parsed_options=options, catch_exceptions=False)
