// Made up for the tests, in the forms that Ray's headers use from 1.0 on.
// Format: RAY_CONFIG(type, name, default_value).
#pragma once
#define RAY_CONFIG(type, name, default_value) \
  type name = default_value;

/// Ray 1.x counted heartbeats.
RAY_CONFIG(int64_t, num_heartbeats_timeout, 30)
RAY_CONFIG(int64_t, cookie, 0x5241590000000000)
RAY_CONFIG(uint64_t, keep_ms, /* 5 min (or so), */ 60 * 1000 * 5);
RAY_CONFIG(int64_t, spill_bytes, 3ULL * 1024 * 1024 * 1024)  // RAY_CONFIG(int, gone, 1)
RAY_CONFIG(int, buffer_bytes, 1 << 30)
RAY_CONFIG(uint32_t, retries, -1)
RAY_CONFIG(int64_t, free_bytes, (int64_t)-1)
RAY_CONFIG(float, threshold, 0.95f)
RAY_CONFIG(std::string, url, "http://a/b, (c" " \"d\"")
RAY_CONFIG(std::vector<std::string>, modules, {})
/*
RAY_CONFIG(bool, retired, true)
*/
RAY_CONFIG(bool, on_unless_off,
           getenv("RAY_ON") == nullptr || getenv("RAY_ON") == std::string("1"))
RAY_CONFIG(uint32_t,
           wait_s,
           std::getenv("RAY_SLOW") != nullptr && std::getenv("RAY_SLOW") == std::string("1")
               ? 120
               : 10)
RAY_CONFIG(float, spread,
           getenv("RAY_SPREAD") != nullptr ? std::stof(getenv("RAY_SPREAD")) : 0.5)
RAY_CONFIG(int64_t, period_ms, env_int64_t("RAY_PERIOD_MS", 10 * 100))
RAY_CONFIG(int64_t, handlers, wait_s() * 100)
RAY_CONFIG(uint32_t, threads, std::max(1U, std::thread::hardware_concurrency() / 4U))
#ifdef _WIN32
RAY_CONFIG(bool, forks, false)
#else
RAY_CONFIG(bool, forks, true)
#endif
