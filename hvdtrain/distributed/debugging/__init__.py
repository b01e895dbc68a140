"""`breakpoint()` in users' code: one rank stops, and reads the terminal that started the job."""
