"""Applies the compare chart as Argo CD does: rendered, and marked as part of an application."""

import yaml

from support.control_plane import render


def sync_as_argo_cd(plane, ns, run):
    """Returns the name of the release's benchmark, which is cancelled from the start."""
    values = {"targets": [{"name": "hosted", "url": "https://llm.example.com/v1"}], "run": run, "cancel": True}
    release, benchmark = render("latbench-compare", values, "gpus")
    benchmark["metadata"]["annotations"]["argocd.argoproj.io/tracking-id"] = "app"
    for body in (release, benchmark):
        body["metadata"]["namespace"] = ns.name
    plane.kubectl("apply", "-f", "-", text=yaml.safe_dump_all([release, benchmark]))
    return benchmark["metadata"]["name"]
