# One image for the Director and the Envoys. Add what your flows import:
#   docker build --build-arg PACKAGES="torch scikit-learn" --tag convoyfl:VERSION .
FROM python:3.11-slim

ARG PACKAGES=""
COPY pyproject.toml README.md LICENSE /source/
COPY src /source/src
RUN pip install --no-cache-dir /source $PACKAGES \
    && useradd --uid 10001 --user-group --home-dir /var/lib/convoy --create-home convoy

# By number, or Kubernetes cannot tell that the user is not root.
USER 10001:10001
WORKDIR /var/lib/convoy
ENTRYPOINT ["convoy"]
