"""Where jobs run. An engine knows nothing of networks."""
