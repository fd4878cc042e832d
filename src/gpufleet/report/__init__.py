"""Makes pages, plots and spreadsheets, in which a user's text stays text."""
