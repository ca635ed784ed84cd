"""From data and hours to a trained model: `nago auto`."""
