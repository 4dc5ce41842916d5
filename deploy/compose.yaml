# The node, Orthanc as its PACS, and OHIF. Every port is published on loopback only.
services:
  prognode:
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    volumes:
      - ./compose.toml:/etc/prognode/config.toml:ro
      - prognode-data:/var/lib/prognode
    ports:
      - 127.0.0.1:8080:8080
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - import urllib.request as web; web.urlopen("http://127.0.0.1:8080/health", timeout=10)
      start_period: 1m
    init: true
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    stop_grace_period: 2m
    restart: unless-stopped

  orthanc:
    image: jodogne/orthanc-plugins:1.12.4
    command: /etc/orthanc/orthanc.json
    environment:
      ORTHANC_PASSWORD: ${ORTHANC_PASSWORD:?choose a password of letters and digits}
    volumes:
      - ./orthanc:/etc/orthanc:ro
      - orthanc-data:/var/lib/orthanc/db
    ports:
      - 127.0.0.1:4242:4242
      - 127.0.0.1:8042:8042
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped

  viewer:
    build: viewer
    depends_on: [orthanc]
    ports:
      - 127.0.0.1:3000:8080
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped

volumes:
  prognode-data:
  orthanc-data:
