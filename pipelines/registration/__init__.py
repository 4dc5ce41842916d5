"""Registration of DCE phases and of other sequences."""
