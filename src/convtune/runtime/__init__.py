"""From a Problem to a prepared plan: settings in force, decisions, and what to do on failure."""
