"""KV connectors, which move cache blocks between engines and stores."""
