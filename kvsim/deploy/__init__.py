"""From a scenario to the deployment that the core runs, with its checks and warnings."""
