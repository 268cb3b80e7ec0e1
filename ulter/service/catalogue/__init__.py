"""The catalogue: the features that a request need not send, as the service looks them up."""
