"""Open any model that a user names: its architecture, its lazy weights and its add-ons."""
