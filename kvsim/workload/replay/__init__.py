"""From a trace and the workload's settings to the tables of a load driver."""
