"""When requests are sent: from a trace and a `LoadSpec` to the tables of a driver.

drivers             chooses the driver and its defaults
streams, schedule   split sessions into sequential streams, and time their turns
prompts, compaction what the server sees of each request
agentx, sessions    the tables of the two drivers that play sessions on lanes
arrivals, open_loop the times of arrivals at a rate, and the table of the open-loop driver
load                joins those, and has the sequential driver
"""
