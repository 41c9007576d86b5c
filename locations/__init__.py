"""Files where users keep them: on disk, in S3 and on the hub. The client and the service share this."""
