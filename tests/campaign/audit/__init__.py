"""What must hold after a round, by the witness's and the clients' word against farside's."""
