"""End the job, with one report, when any rank fails, dies or stops making progress."""
