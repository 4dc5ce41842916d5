# OHIF, in the version that Prognode's results are tested in.
FROM node:26-trixie-slim AS download
WORKDIR /ohif
# Its own config points at a public server.
RUN tar -xzf "$(npm pack --silent @ohif/app@3.14.1)" --strip-components=1 \
    --exclude='*.map' --exclude='app-config.js*' package/dist

FROM nginxinc/nginx-unprivileged:1.27-alpine
COPY --from=download /ohif/dist /srv/ohif
COPY app-config.js /srv/ohif/
COPY nginx.conf /etc/nginx/conf.d/default.conf
