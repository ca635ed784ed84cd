"""What every other package uses. Nothing here knows of networks or data sets."""
