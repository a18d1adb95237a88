"""Hot days and cold nights: the scores of Weyn et al. (2026), section 4.2."""
