"""What every method shares: events, the schedule, the population, features and the driver."""
