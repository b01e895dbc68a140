"""`hvdtrain bundle`: all that a host with no package index needs, in one folder."""
