from latbench.protocol.events import FINISHED_AT_LIMIT

AT_LIMIT = FINISHED_AT_LIMIT
