"""When requests are sent: from a trace and a `LoadSpec` to the tables of a driver.

drivers             chooses the driver and its defaults
streams, schedule   split sessions into sequential streams, and time their turns
prompts, compaction what the server sees of each request
agentx, sessions    the tables of the two drivers that play sessions on lanes
load                joins those, and has the open-loop and sequential drivers
"""
