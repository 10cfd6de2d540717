"""Reading and caching other machines' shards, and serving this machine's."""
