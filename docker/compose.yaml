# Three hosts on one machine, with the CPU image. See docs/docker.md.
#   docker compose -f docker/compose.yaml up --detach --wait
#   docker compose -f docker/compose.yaml exec server2 \
#       horovodrun -np 3 -H server2:1,server3:1,server4:1 python -m hvdtrain

x-worker: &worker
  image: ${HVDTRAIN_IMAGE:-hvdtrain:cpu}
  command: [worker]
  shm_size: 2gb
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  volumes: ["keys:/keys:ro", "workspace:/workspace"]
  depends_on:
    keys:
      condition: service_completed_successfully
  healthcheck:
    test: [CMD, ssh, localhost, "true"]
    interval: 5s

services:
  keys:
    image: ${HVDTRAIN_IMAGE:-hvdtrain:cpu}
    command: [keygen]
    volumes: ["keys:/keys"]
  server2:
    <<: *worker
    hostname: server2
  server3:
    <<: *worker
    hostname: server3
  server4:
    <<: *worker
    hostname: server4

volumes:
  keys:
  workspace:
