"""The user's own work, measured without and with convtune."""
