# Named steerings, served as the models <model>:<name>. After a change here:
#   docker compose restart server
# `steerline vectors list --json` gives each vector's sha256.
#
# candid:
#   - vector_id: pure_compliance
#     sha256: "<64 hex digits>"
#     alpha: -0.3
