"""Steps the envs that it knows for a whole slice at once."""
