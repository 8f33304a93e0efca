# TAPEWIRE_API_KEY=... docker compose up --build
services:
  tapewire:
    build: .
    image: tapewire
    ports:
      # Drop the address to serve other machines too.
      - "127.0.0.1:8000:8000"
    environment:
      # Stored state belongs to its key, so one made up at each start would not find it again.
      TAPEWIRE_API_KEY: ${TAPEWIRE_API_KEY:?set TAPEWIRE_API_KEY to a long random text, such as the output of openssl rand -hex 24}
    volumes:
      - data:/data
    # The service takes three quarters of this as its --memory-limit.
    mem_limit: 4g
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped
    # Time to finish queued work and save durable contexts.
    stop_grace_period: 60s

volumes:
  data:
