"""The PopXL back end: phased programs on IPUs."""
