"""Operating a store between runs: status, export, verify, rollback and gc."""
