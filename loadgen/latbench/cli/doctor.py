"""`latbench doctor`."""

from typer import Exit

from latbench.cli.kube import Context, Kubeconfig, Namespace, cluster


def doctor(namespace: Namespace = None, context: Context = None, kubeconfig: Kubeconfig = None) -> None:
    """Check an installation, and say how to fix it.

    Changes nothing. Exits with 1 if a check fails, and with 0 if there are only warnings.
    """
    from latbench.cli.display import show_finding
    from latbench.kube.doctor import examine

    failed = False
    with cluster(namespace, context, kubeconfig) as (api, namespace):
        for topic, finding in examine(api, namespace):
            show_finding(topic, *finding)
            failed |= finding.state == "fail"
    raise Exit(int(failed))
