"""What can be known of a target's pods before they are created. benchmark/precheck.py reads the cluster for these."""
