"""What several families share, so that none of them imports another."""
