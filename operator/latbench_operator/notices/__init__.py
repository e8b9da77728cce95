"""Posts what runs and schedules have found to the administrator's webhooks."""
