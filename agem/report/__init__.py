"""What people read: run records, the audit page, contact sheets and explanations."""
