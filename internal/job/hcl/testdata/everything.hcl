# This job has nearly every setting that a service can have.
job "everything" {
  namespace   = "team"
  priority    = 70
  datacenters = ["eu-*"]
  meta        = { owner = "ops", "a.b" = "c" }

  notify {
    url = "https://example.com/hook"
    on  = ["failure"]
  }
  constraint {
    attribute = "${attr.kernel.name}"
    value     = "linux"
  }
  constraint {
    distinct_property = "${meta.rack}"
    value             = 2
  }
  affinity {
    attribute = "${node.class}"
    regexp    = "^fast"
    weight    = -20
  }
  update {
    max_parallel     = 0
    health_check     = "task_states"
    min_healthy_time = "0s"
    healthy_deadline = "1m"
    auto_revert      = true
  }
  reschedule {
    attempts = 3
    interval = "1h"
  }
  migrate {
    max_parallel = 2
  }

  group "containers" {
    count          = 0
    shutdown_delay = "2s"

    constraint {
      distinct_hosts = true
    }
    constraint {
      attribute = "${meta.gpu}"
      operator  = "is_not_set"
    }
    spread {
      attribute = "${node.datacenter}"
      weight    = 80
      target "eu-1" {
        percent = 60
      }
      target "other" {
        value   = " spaced "
        percent = 0
      }
    }
    update {
      progress_deadline = "0s"
      canary            = 1
      auto_promote      = true
    }
    reschedule {
      delay          = "2s"
      delay_function = "fibonacci"
      max_delay      = "1m"
    }
    restart {
      attempts = 0
      mode     = "delay"
    }
    disconnect {
      lost_after = "1h"
      replace    = true
      reconcile  = "longest_running"
    }
    ephemeral_disk {
      size   = 500
      sticky = true
    }
    volume "data" {
      type      = "host"
      source    = "data"
      read_only = true
    }
    network {
      mode = "host"
      dns {
        servers  = ["10.0.0.1"]
        searches = ["example.com"]
      }
      port "http" {
        to = 8080
      }
      port "dns" {
        static       = 53
        host_network = "lan"
      }
    }
    service {
      name         = "${JOB}-web"
      task         = "app"
      port         = "http"
      tags         = ["a"]
      canary_tags  = ["b"]
      address_mode = "driver"
      on_update    = "ignore_warnings"
      meta {
        a = "b"
      }
      weights {
        passing = 3
      }
      check_restart {
        limit = 3
        grace = "0s"
      }
      check {
        type            = "http"
        path            = "health"
        method          = "post"
        body            = "{}"
        protocol        = "https"
        tls_skip_verify = true
        initial_status  = "passing"
        header {
          Accept = ["a", "b"]
        }
      }
      check {
        type   = "http"
        header = { "X.Y" = ["z"] }
      }
      check {
        name         = "rpc"
        type         = "grpc"
        port         = 9000
        grpc_service = "Health"
        grpc_use_tls = true
        interval     = "1s"
      }
    }

    task "app" {
      driver      = "docker"
      user        = "1000:1000"
      leader      = true
      kill_signal = "term"

      config {
        image              = "ghcr.io/team/app:1"
        image_pull_timeout = "1m"
        load               = "${NOMAD_ALLOC_DIR}/app.tar"
        entrypoint         = ["tini", "--"]
        command            = "serve"
        args               = ["-p", "${NOMAD_PORT_http}"]
        work_dir           = "/srv"
        ports              = ["http"]
        network_mode       = "backend"
        network_aliases    = ["app"]
        ipv4_address       = "10.1.0.2"
        mac_address        = "02:42:ac:11:00:02"
        hostname           = "app"
        dns_servers        = ["10.0.0.2"]
        dns_options        = ["ndots:1"]
        extra_hosts        = ["db:10.0.0.3"]
        cap_add            = ["cap_net_admin"]
        pid_mode           = "host"
        uts_mode           = "private"
        shm_size           = 1024
        cpu_hard_limit     = true
        cpu_cfs_period     = 5000
        cpuset_cpus        = "0-1"
        memory_hard_limit  = 900
        volume_driver      = "nfs"
        volumes            = ["shared:/shared:nocopy", "./conf:/conf:ro,z", "/srv:/host:rslave"]
        devices            = [{ host_path = "/dev/dri", cgroup_permissions = "rw" }]
        labels             = { "a.b" = "c" }
        auth {
          username = "u"
          password = "p"
        }
        logging {
          driver = "journald"
          config {
            tag = "app"
          }
        }
        healthchecks {
          disable = true
        }
        ulimit {
          nofile = "1024:-1"
        }
        port_map {
          admin = 81
        }
        mount {
          type   = "bind"
          source = "${NOMAD_SECRETS_DIR}/key"
          target = "/key"
          bind_options {
            propagation = "rshared"
          }
        }
        mount {
          source = "cache"
          target = "/cache"
          volume_options {
            no_copy = true
            labels  = { a = "b" }
            driver_config {
              name    = "local"
              options = { o = "size=1m" }
            }
          }
        }
        mount {
          type   = "tmpfs"
          target = "/scratch"
          tmpfs_options {
            size = 4096
            mode = 448
          }
        }
      }
      resources {
        cpu        = 200
        memory     = 400
        memory_max = 800
        network {
          port "admin" {}
          port "dns" {}
        }
      }
      volume_mount {
        volume           = "data"
        destination      = "data"
        propagation_mode = "host-to-task"
      }
      service {
        port = "dns"
        check {
          type    = "script"
          command = "/bin/true"
          args    = ["a"]
        }
      }
    }

    task "setup" {
      driver = "exec"

      lifecycle {
        hook    = "prestart"
        sidecar = true
      }
      config {
        command  = "/bin/setup"
        ipc_mode = "host"
        cap_drop = ["all"]
      }
      resources {
        cores = 1
      }
      restart {
        attempts = 4
        delay    = "0s"
      }
      logs {
        max_files = 2
        enabled   = false
      }
      artifact {
        source      = "https://example.com/a.tgz//bin?sig=1"
        destination = "local/bin"
        chown       = true
        headers {
          Accept = "a/b"
        }
        options {
          checksum = "d41d8cd98f00b204e9800998ecf8427e"
          archive  = "TGZ"
        }
      }
      artifact {
        source = "git@example.com:team/repo.git?ref=v1&depth=1"
        mode   = "dir"
      }
      template {
        data          = "A={{ key \"a\" }}"
        destination   = "secrets/env"
        env           = true
        perms         = "600"
        uid           = 0
        change_mode   = "signal"
        change_signal = "hup"
        splay         = "0s"
        wait {}
      }
      template {
        source      = "local/in.tpl"
        destination = "${NOMAD_ALLOC_DIR}/out"
        change_mode = "script"
        change_script {
          command = "/bin/reload"
          timeout = "1s"
        }
      }
    }
  }

  group "bridged" {
    stop_after_client_disconnect = "30s"

    network {
      mode     = "bridge"
      hostname = "bridged"
      port "http" {}
    }
    task "app" {
      driver = "docker"
      config {
        image = "app:1"
        ports = ["http"]
      }
    }
  }

  group "meshed" {
    network {
      mode     = "bridge"
      peers    = ["meshed", "other/*"]
      outbound = false
      port "public" {
        static  = 8443
        to      = 443
        publish = "cluster"
      }
    }
    service {
      name    = "meshed"
      port    = 443
      open_to = ["partners"]
      ingress {
        hosts          = ["shop.example.com", "*.example.org"]
        path           = "/api"
        tls            = "nomad/jobs/everything/tls"
        drain_timeout  = "5m"
      }
      check { type = "tcp" }
      connect {
        sidecar_service {
          proxy {
            local_service_port = 8443
            upstreams {
              destination_name      = "db"
              destination_namespace = "shared"
              datacenter            = "dc2"
              local_bind_port       = 5432
              local_bind_address    = "127.0.0.2"
            }
          }
        }
      }
    }
    service {
      name = "bare"
      connect {
        sidecar_service {}
      }
    }
    task "app" {
      driver = "docker"
      config { image = "app:1" }
    }
  }

  task "lone" {
    driver       = "raw_exec"
    kill_timeout = "0s"
    env {
      A = "b"
    }
    config {
      command  = "/bin/date"
      fallback = "exec"
    }
  }
}
