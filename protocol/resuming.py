"""How a broken download goes on. The client says how many bytes it has, and their CRC-32.

An export is made as it is sent, so it has no length or tag that HTTP's own ranges could rest on.
"""

RESUME_HEADER = "Batchyard-Resume"  # "BYTES,CRC32", in decimal. The reply repeats it if it was honoured
