// referee: an OpenAI-style server that knows the truth.
//
// It emits vLLM-shaped replies on a schedule and records, for each request, when the kernel received it and when its
// first and last tokens were handed to the kernel. A load generator's reported latencies can then be held against what
// really happened. A reply's id ends with its row's id in hexadecimal.
//
// TLS runs through memory buffers, so the socket is still read with its kernel stamps, and a token is stamped after
// its encryption. The truth stays true when the referee falls behind: it records writes, not plans.
//
//   cc -O2 -o referee referee.c -lssl -lcrypto
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <getopt.h>
#include <netinet/tcp.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

#define MAX_FDS 65536
#define MAX_TIMERS (4 * MAX_FDS)
#define MAX_REQUEST (16 << 20)
#define MAX_TOKENS 65536
#define MAX_INPUTS 128
// Sleeping costs more than writing a token, so with many streams the tokens of half a millisecond go out together.
#define BUSY_STREAMS 100
#define BUSY_SLEEP_NS 500000
#define DIMENSIONS 1024
#define MAX_TEXT (5 * MAX_TOKENS + 1)

static const char usage[] =
    "usage: referee [options] TRUTH.csv    Listens on loopback and prints its port. SIGTERM ends it.\n"
    "  --port N               default 0: any free port. Referees that are given the same one share its clients\n"
    "  --ids-after N          so that those referees' ids differ\n"
    "  --ttft-ms MS           default 100\n"
    "  --itl-ms MS            default 10\n"
    "  --jitter FRACTION      scale each delay by a uniform draw from 1 - FRACTION to 1 + FRACTION\n"
    "  --seed N               of those draws\n"
    "  --tokens-per-event N   after the first token, which comes alone\n"
    "  --lockstep             all streams get their tokens on the same tick, one every ITL\n"
    "  --tls FILE             PEM file with the private key and the certificate chain\n";

typedef enum { OPENAI, RESPONSES, MESSAGES, EMBEDDINGS, RERANK } Api;  // the first is chat or completions
typedef struct {
    char *in;
    size_t len, cap;
    SSL *tls;
    Api api;
    int inputs, base64;
    int chat, stream, usage, total, sent, prompt_tokens;
    uint64_t id;  // 0 while no reply is under way
    int64_t arrived, first;
    char opening[136];  // of each event's JSON. Formatting it for every token took a tenth of the referee's time
} Conn;
typedef struct { int64_t due; uint64_t id; int fd; } Timer;

static Conn conns[MAX_FDS];
static Timer heap[MAX_TIMERS];
static int timers, tokens_per_event = 1, lockstep;
static int64_t ttft_ns = 100000000, itl_ns = 10000000;
static double jitter;
static uint64_t seed, last_id;
static SSL_CTX *tls;
static FILE *truth;
static volatile sig_atomic_t stopping;

static int64_t now_ns(void) {
    struct timespec t;
    clock_gettime(CLOCK_REALTIME, &t);
    return t.tv_sec * 1000000000LL + t.tv_nsec;
}

static void push(Timer t) {
    if (timers == MAX_TIMERS) fputs("referee: too many abandoned requests\n", stderr), exit(1);
    int i = timers++;
    for (; i && heap[(i - 1) / 2].due > t.due; i = (i - 1) / 2) heap[i] = heap[(i - 1) / 2];
    heap[i] = t;
}

static Timer pop(void) {
    Timer top = heap[0], t = heap[--timers];
    int i = 0;
    for (int c; (c = 2 * i + 1) < timers; i = c) {
        if (c + 1 < timers && heap[c + 1].due < heap[c].due) c++;
        if (heap[c].due >= t.due) break;
        heap[i] = heap[c];
    }
    heap[i] = t;
    return top;
}

static uint64_t splitmix(uint64_t x) {
    x += 0x9e3779b97f4a7c15;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
}

// The draw depends on the seed, the request and the token only, so the order of events cannot change it.
static void schedule(int fd, int64_t from, int64_t delay) {
    Conn *c = &conns[fd];
    double draw = (splitmix(splitmix(seed) ^ (c->id << 20 | c->sent)) >> 11) * 0x1p-52 - 1;
    int64_t due = from + delay + (int64_t)(delay * jitter * draw);
    if (lockstep) due = (due + itl_ns - 1) / itl_ns * itl_ns;
    push((Timer){due, c->id, fd});
}

static void drop(int fd) {
    free(conns[fd].in);
    SSL_free(conns[fd].tls);
    conns[fd] = (Conn){0};
    close(fd);
}

// Returns the time of the write. A client that lets its socket buffer fill is dropped: that returns 0, and the
// request never reaches the truth file. With no data, it flushes TLS's own messages.
static int64_t put(int fd, const char *data, long n) {
    SSL *session = conns[fd].tls;
    if (session) {
        if (n) SSL_write(session, data, n);
        n = BIO_get_mem_data(SSL_get_wbio(session), &data);
    }
    int64_t written = now_ns();
    if (n && send(fd, data, n, MSG_NOSIGNAL) != n) return drop(fd), 0;
    if (session) BIO_reset(SSL_get_wbio(session));
    return written;
}

static int64_t reply(int fd, const char *status, const char *body) {
    static char out[MAX_TEXT + 2048];
    return put(fd, out, sprintf(out, "HTTP/1.1 %s\r\ncontent-type: application/json\r\ncontent-length: %zu\r\n\r\n%s",
                                status, strlen(body), body));
}

static void set_opening(Conn *c) {
    const char *object = !c->chat ? "text_completion" : c->stream ? "chat.completion.chunk" : "chat.completion";
    snprintf(c->opening, sizeof c->opening,
             "{\"id\":\"%s-%032lx\",\"object\":\"%s\",\"created\":%ld,\"model\":\"referee\",",
             c->chat ? "chatcmpl" : "cmpl", c->id, object, c->arrived / 1000000000);
}

// Adds `count` words, starting after the reply's first `before`.
static char *add_words(char *out, const Conn *c, int before, int count) {
    static const char *words[] = {" the", " of", " and", " to", " in", " is", " that", " for"};
    while (count--) out = stpcpy(out, words[(c->id + ++before) % 8]);
    return out;
}

static char *add_choice(char *out, Conn *c, int tokens) {
    out = stpcpy(out, "\"choices\":[{\"index\":0,");
    out = stpcpy(out, !c->chat     ? "\"text\":\""
                      : !c->stream ? "\"message\":{\"role\":\"assistant\",\"content\":\""
                      : tokens     ? "\"delta\":{\"content\":\""
                                   : "\"delta\":{\"role\":\"assistant\",\"content\":\"");
    out = add_words(out, c, c->sent, tokens);
    c->sent += tokens;
    out = stpcpy(stpcpy(out, c->chat ? "\"}" : "\""), ",\"logprobs\":null,\"finish_reason\":");
    return stpcpy(out, c->sent == c->total ? "\"length\"}]" : "null}]");
}

static char *add_usage(char *out, const Conn *c) {
    return out + sprintf(out, ",\"usage\":{\"prompt_tokens\":%d,\"total_tokens\":%d,\"completion_tokens\":%d}",
                         c->prompt_tokens, c->prompt_tokens + c->total, c->total);
}

// One chunk, which holds the pieces up to a NULL.
static char *add_chunk(char *out, const char *const pieces[]) {
    size_t size = 0;
    for (int i = 0; pieces[i]; i++) size += strlen(pieces[i]);
    for (int shift = (63 - __builtin_clzl(size)) & ~3; shift >= 0; shift -= 4)
        *out++ = "0123456789abcdef"[size >> shift & 15];
    out = stpcpy(out, "\r\n");
    for (int i = 0; pieces[i]; i++) out = stpcpy(out, pieces[i]);
    return stpcpy(out, "\r\n");
}

static char *add_event(char *out, const char *payload) {
    return add_chunk(out, (const char *[]){"data: ", payload, "\n\n", NULL});
}

// An event of the Responses or Messages API. Its other fields are the three pieces, joined.
static char *add_typed(char *out, const char *type, const char *before, const char *text, const char *after) {
    return add_chunk(out, (const char *[]){"event: ", type, "\ndata: {\"type\":\"", type, "\"", before, text, after,
                                           "}\n\n", NULL});
}

static int next_event_tokens(const Conn *c) {
    return !c->sent ? 1 : c->total - c->sent < tokens_per_event ? c->total - c->sent : tokens_per_event;
}

// The whole response or message, with the tokens sent so far.
static char *reply_object(char *json, const Conn *c) {
    static char text[MAX_TEXT];
    *add_words(text, c, 0, c->sent) = 0;
    if (c->api == MESSAGES)
        sprintf(json, "{\"id\":\"msg-%lx\",\"type\":\"message\",\"content\":[{\"type\":\"text\",\"text\":\"%s\"}],"
                      "\"stop_reason\":%s,\"usage\":{\"input_tokens\":%d,\"output_tokens\":%d}}",
                c->id, text, c->sent ? "\"max_tokens\"" : "null", c->prompt_tokens, c->sent);
    else
        sprintf(json, "{\"id\":\"resp-%lx\",\"status\":\"%s\",\"output\":[{\"type\":\"message\",\"content\":"
                      "[{\"type\":\"output_text\",\"text\":\"%s\"}]}],\"usage\":{\"input_tokens\":%d,\"output_tokens\":%d}}",
                c->id, c->sent ? "incomplete" : "in_progress", text, c->prompt_tokens, c->sent);
    return json;
}

static char *add_responses_events(char *out, Conn *c, const char *text, int tokens, char *json) {
    static const char place[] = ",\"item_id\":\"msg_0123456789abcdef\",\"output_index\":0,\"content_index\":0,"
                                "\"logprobs\":[],\"sequence_number\":10,\"delta\":\"";
    if (!c->sent) out = add_typed(out, "response.created", ",\"response\":", reply_object(json, c), "");
    out = add_typed(out, "response.output_text.delta", place, text, "\"");
    if ((c->sent += tokens) < c->total) return out;
    *add_words(json, c, 0, c->total) = 0;
    out = add_typed(out, "response.output_text.done", ",\"text\":\"", json, "\"");
    out = add_typed(out, "response.content_part.done", ",\"part\":{\"text\":\"", json, "\"}");
    out = add_typed(out, "response.output_item.done", ",\"item\":{\"content\":[{\"text\":\"", json, "\"}]}");
    return add_typed(out, "response.incomplete", ",\"response\":", reply_object(json, c), "");
}

static char *add_messages_events(char *out, Conn *c, const char *text, int tokens, char *json) {
    if (!c->sent) {
        out = add_typed(out, "message_start", ",\"message\":", reply_object(json, c), "");
        out = add_typed(out, "content_block_start", ",\"index\":0,\"content_block\":{\"type\":\"text\",\"text\":\"", "", "\"}");
    }
    out = add_typed(out, "content_block_delta", ",\"index\":0,\"delta\":{\"type\":\"text_delta\",\"text\":\"", text, "\"}");
    if ((c->sent += tokens) < c->total) return out;
    sprintf(json, "%d", c->total);
    out = add_typed(out, "content_block_stop", ",\"index\":0", "", "");
    out = add_typed(out, "message_delta", ",\"delta\":{\"stop_reason\":\"max_tokens\"},\"usage\":{\"output_tokens\":", json, "}");
    return add_typed(out, "message_stop", "", "", "");
}

static int64_t write_typed_tokens(int fd) {
    static char text[MAX_TEXT], json[MAX_TEXT + 1024], out[5 * MAX_TEXT + 4096];
    Conn *c = &conns[fd];
    if (!c->stream) return c->sent = c->total, reply(fd, "200 OK", reply_object(json, c));
    int tokens = next_event_tokens(c);
    *add_words(text, c, c->sent, tokens) = 0;
    char *end = (c->api == MESSAGES ? add_messages_events : add_responses_events)(out, c, text, tokens, json);
    if (c->sent == c->total) end = stpcpy(end, "0\r\n\r\n");
    return put(fd, out, end - out);
}

// The same vector for every input. In base64 each of its numbers is 0x3d3d3d3d, and the last group is padded.
static const char *vector(int base64) {
    static char as_text[22 * DIMENSIONS + 2], packed[6 * DIMENSIONS];
    if (!*as_text) {
        char *end = as_text;
        for (int i = 0; i < DIMENSIONS; i++) end += sprintf(end, "%c%.17f", i ? ',' : '[', (i * 37 % 101 - 50) / 1601.0);
        strcpy(end, "]");
        end = stpcpy(packed, "\"");
        for (int i = 0; i < 4 * DIMENSIONS / 3; i++) end = stpcpy(end, "PT09");
        strcpy(end, "PQ==\"");
    }
    return base64 ? packed : as_text;
}

static int64_t write_outputs(int fd) {
    static char json[MAX_INPUTS * (22 * DIMENSIONS + 100) + 256], out[sizeof json + 256];
    Conn *c = &conns[fd];
    char *end = json + sprintf(json, "{\"id\":\"pool-%lx\",\"usage\":{\"prompt_tokens\":%d},\"%s\":", c->id,
                               c->prompt_tokens, c->api == RERANK ? "results" : "data");
    for (int i = 0; i < c->inputs; i++) {
        end += sprintf(end, "%c{\"index\":%d,", i ? ',' : '[', i);
        end = c->api == RERANK ? stpcpy(end, "\"relevance_score\":0.5") : stpcpy(stpcpy(end, "\"embedding\":"), vector(c->base64));
        end = stpcpy(end, "}");
    }
    long size = stpcpy(end, "]}") - json;
    int head = sprintf(out, "HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %ld\r\n\r\n", size);
    memcpy(out + head, json, size);
    return put(fd, out, head + size);
}

static int64_t write_tokens(int fd) {
    static char json[MAX_TEXT + 1024], out[MAX_TEXT + 4096];
    Conn *c = &conns[fd];
    if (c->api == EMBEDDINGS || c->api == RERANK) return write_outputs(fd);
    if (c->api != OPENAI) return write_typed_tokens(fd);
    char *rest = stpcpy(json, c->opening), *end = out;
    if (!c->stream) return strcpy(add_usage(add_choice(rest, c, c->total), c), "}"), reply(fd, "200 OK", json);
    if (c->chat && !c->sent) strcpy(add_choice(rest, c, 0), "}"), end = add_event(end, json);
    strcpy(add_choice(rest, c, next_event_tokens(c)), "}"), end = add_event(end, json);
    if (c->sent == c->total) {
        if (c->usage) strcpy(add_usage(stpcpy(rest, "\"choices\":[]"), c), "}"), end = add_event(end, json);
        end = stpcpy(add_event(end, "[DONE]"), "0\r\n\r\n");
    }
    return put(fd, out, end - out);
}

static void on_timer(Timer t) {
    Conn *c = &conns[t.fd];
    if (c->id != t.id) return;
    int64_t written = write_tokens(t.fd);
    if (!written) return;
    if (!c->first) c->first = written;
    if (c->sent < c->total) return schedule(t.fd, t.due, next_event_tokens(c) * itl_ns);
    fprintf(truth, "%lu,%ld,%ld,%ld,%d,%d\n", c->id, c->arrived, c->first, written, c->prompt_tokens, c->total);
    c->id = 0;
}

static const char *field(const char *body, const char *key) {
    const char *p = strstr(body, key);
    return p ? p + strlen(key) + strspn(p + strlen(key), ": ") : "";
}

// Prompt length is taken as one token per space or comma in the body: one a word or a listed token id, plus a few.
static int count_words(const char *body) {
    int n = 0;
    for (; *body; body++) n += (*body == ' ' || *body == ',') && body[1] != ' ';
    return n;
}

static void start_reply(int fd, const char *body) {
    static const char head[] = "HTTP/1.1 200 OK\r\ncontent-type: text/event-stream; charset=utf-8\r\n"
                               "transfer-encoding: chunked\r\n\r\n";
    Conn *c = &conns[fd];
    c->api = !strncmp(c->in, "POST /v1/responses", 18) ? RESPONSES : !strncmp(c->in, "POST /v1/messages", 17) ? MESSAGES : OPENAI;
    const char *limit = c->api == RESPONSES ? "\"max_output_tokens\"" : "\"max_completion_tokens\"";
    c->total = atoi(field(body, limit)) ?: atoi(field(body, "\"max_tokens\"")) ?: 16;
    if (c->total < 0 || c->total > MAX_TOKENS)
        return (void)reply(fd, "400 Bad Request", "{\"error\":{\"message\":\"max_tokens must be 1 to 65536\"}}");
    c->chat = !strncmp(c->in, "POST /v1/chat", 13);
    c->stream = *field(body, "\"stream\"") == 't';
    c->usage = *field(body, "\"include_usage\"") == 't';
    c->prompt_tokens = count_words(body);
    c->sent = c->first = 0;
    c->id = ++last_id;
    set_opening(c);
    if (!c->stream) schedule(fd, c->arrived, ttft_ns + (c->total - 1) * itl_ns);
    else if (put(fd, head, sizeof head - 1)) schedule(fd, c->arrived, ttft_ns);
}

// The texts must hold no quote or bracket. Each word is a token, and a query counts once for each document.
static void start_outputs(int fd, const char *body, Api api) {
    Conn *c = &conns[fd];
    int quotes = 0, spaces = 0, query_words = api == RERANK;
    for (const char *p = field(body, api == RERANK ? "\"documents\"" : "\"input\""); *p && *p != ']'; p++)
        quotes += *p == '"', spaces += *p == ' ';
    for (const char *p = field(body, "\"query\""); *p && *++p != '"';) query_words += *p == ' ';
    if (quotes < 2 || quotes > 2 * MAX_INPUTS)
        return (void)reply(fd, "400 Bad Request", "{\"error\":{\"message\":\"give 1 to 128 inputs\"}}");
    c->api = api, c->inputs = quotes / 2, c->base64 = !!strstr(body, "\"base64\"");
    c->prompt_tokens = spaces + c->inputs * (1 + query_words);
    c->total = c->sent = c->first = 0;
    c->id = ++last_id;
    schedule(fd, c->arrived, ttft_ns);
}

static void append(Conn *c, const char *data, size_t n) {
    if (c->len + n >= c->cap) c->in = realloc(c->in, c->cap = 2 * c->len + n + 1);
    memcpy(c->in + c->len, data, n);
    c->in[c->len += n] = 0;
}

// Returns the kernel's time for the bytes read, or 0 if there were none.
static int64_t receive(int fd) {
    static char data[1 << 18];
    Conn *c = &conns[fd];
    struct cmsghdr control[4];
    struct msghdr msg = {.msg_iov = &(struct iovec){data, sizeof data}, .msg_iovlen = 1,
                         .msg_control = control, .msg_controllen = sizeof control};
    ssize_t n = recvmsg(fd, &msg, 0);
    if (n < 0 && errno == EAGAIN) return 0;
    if (n <= 0 || c->len > MAX_REQUEST) return drop(fd), 0;
    struct timespec *at = CMSG_FIRSTHDR(&msg) ? (struct timespec *)CMSG_DATA(control) : NULL;
    int64_t arrived = at ? at->tv_sec * 1000000000LL + at->tv_nsec : now_ns();
    if (!c->tls) return append(c, data, n), arrived;
    ERR_clear_error();
    BIO_write(SSL_get_rbio(c->tls), data, n);
    while ((n = SSL_read(c->tls, data, sizeof data)) > 0) append(c, data, n);
    if (SSL_get_error(c->tls, n) != SSL_ERROR_WANT_READ) return drop(fd), 0;
    return put(fd, NULL, 0) && c->len ? arrived : 0;
}

static void on_readable(int fd) {
    Conn *c = &conns[fd];
    int64_t arrived = receive(fd);
    char *body = arrived ? strstr(c->in, "\r\n\r\n") : NULL;
    if (!body) return;
    body[2] = 0;
    char *length = strcasestr(c->in, "\r\ncontent-length:");
    body[2] = '\r';
    body += 4;
    if (length && c->in + c->len - body < atol(length + 17)) return;
    c->len = 0;
    c->arrived = arrived;

    if (!strncmp(c->in, "POST /v1/chat/completions", 25) || !strncmp(c->in, "POST /v1/completions", 20) ||
        !strncmp(c->in, "POST /v1/responses", 18) || !strncmp(c->in, "POST /v1/messages", 17))
        start_reply(fd, body);
    else if (!strncmp(c->in, "POST /v1/embeddings", 19))
        start_outputs(fd, body, EMBEDDINGS);
    else if (!strncmp(c->in, "POST /v1/rerank", 15))
        start_outputs(fd, body, RERANK);
    else if (!strncmp(c->in, "GET /v1/models", 14))
        reply(fd, "200 OK", "{\"object\":\"list\",\"data\":[{\"id\":\"referee\",\"object\":\"model\",\"max_model_len\":131072}]}");
    else if (!strncmp(c->in, "GET /health", 11))
        reply(fd, "200 OK", "");
    else
        reply(fd, "404 Not Found", "{\"detail\":\"Not Found\"}");
}

static void on_connect(int poller, int fd) {
    if (tls) {
        SSL *session = conns[fd].tls = SSL_new(tls);
        SSL_set_bio(session, BIO_new(BIO_s_mem()), BIO_new(BIO_s_mem()));
        SSL_set_accept_state(session);
    }
    epoll_ctl(poller, EPOLL_CTL_ADD, fd, &(struct epoll_event){EPOLLIN, {.fd = fd}});
}

static void load_tls(const char *pem) {
    tls = SSL_CTX_new(TLS_server_method());
    if (SSL_CTX_use_certificate_chain_file(tls, pem) != 1 || SSL_CTX_use_PrivateKey_file(tls, pem, SSL_FILETYPE_PEM) != 1)
        ERR_print_errors_fp(stderr), exit(2);
}

static void on_signal(int sig) { stopping = sig; }

int main(int argc, char **argv) {
    static const struct option options[] = {
        {"port", 1, 0, 'p'}, {"ttft-ms", 1, 0, 't'},          {"itl-ms", 1, 0, 'i'},   {"jitter", 1, 0, 'j'},
        {"seed", 1, 0, 's'}, {"tokens-per-event", 1, 0, 'e'}, {"lockstep", 0, 0, 'l'}, {"tls", 1, 0, 'c'},
        {"ids-after", 1, 0, 'a'}, {0}};
    int port = 0;
    for (int option; (option = getopt_long(argc, argv, "", options, NULL)) != -1;) switch (option) {
        case 'p': port = atoi(optarg); break;
        case 'a': last_id = strtoull(optarg, NULL, 10); break;
        case 't': ttft_ns = atof(optarg) * 1e6; break;
        case 'i': itl_ns = atof(optarg) * 1e6; break;
        case 'j': jitter = atof(optarg); break;
        case 's': seed = strtoull(optarg, NULL, 10); break;
        case 'e': tokens_per_event = atoi(optarg); break;
        case 'l': lockstep = 1; break;
        case 'c': load_tls(optarg); break;
        default: return fputs(usage, stderr), 2;
    }
    if (optind != argc - 1 || tokens_per_event < 1 || jitter < 0 || jitter > 1 || (lockstep && itl_ns <= 0))
        return fputs(usage, stderr), 2;
    if (!(truth = fopen(argv[optind], "w"))) return perror(argv[optind]), 1;
    fputs("id,arrived_ns,first_token_ns,last_token_ns,prompt_tokens,output_tokens\n", truth);
    signal(SIGTERM, on_signal);
    signal(SIGINT, on_signal);
    prctl(PR_SET_TIMERSLACK, 1);
    struct rlimit files;
    getrlimit(RLIMIT_NOFILE, &files);
    files.rlim_cur = files.rlim_max < MAX_FDS ? files.rlim_max : MAX_FDS;
    setrlimit(RLIMIT_NOFILE, &files);

    int on = 1, server = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0), poller = epoll_create1(0);
    setsockopt(server, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    setsockopt(server, SOL_SOCKET, SO_TIMESTAMPNS, &on, sizeof on);  // accepted sockets inherit these
    setsockopt(server, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    // Where BBR is the default, its pacing could hold a token back after its stamp, and each ACK costs more.
    setsockopt(server, IPPROTO_TCP, TCP_CONGESTION, "reno", 4);
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
    // Set before binding to port 0, this could pick the port of an unrelated referee.
    if (port) setsockopt(server, SOL_SOCKET, SO_REUSEPORT, &on, sizeof on);
    if (bind(server, (void *)&address, sizeof address)) return perror("bind"), 1;
    setsockopt(server, SOL_SOCKET, SO_REUSEPORT, &on, sizeof on);
    if (listen(server, 65535)) return perror("listen"), 1;
    epoll_ctl(poller, EPOLL_CTL_ADD, server, &(struct epoll_event){EPOLLIN, {.fd = server}});
    getsockname(server, (void *)&address, &(socklen_t){sizeof address});
    printf("%d\n", ntohs(address.sin_port));
    fflush(stdout);

    while (!stopping) {
        struct epoll_event ready[256];
        int64_t wait = timers ? heap[0].due - now_ns() : 100000000;
        if (wait > 0 && wait < BUSY_SLEEP_NS && timers >= BUSY_STREAMS) wait = BUSY_SLEEP_NS;
        wait = wait < 0 ? 0 : wait > 100000000 ? 100000000 : wait;
        int n = epoll_pwait2(poller, ready, 256, &(struct timespec){0, wait}, NULL);
        for (int i = 0; i < n; i++) {
            if (ready[i].data.fd != server) on_readable(ready[i].data.fd);
            else for (int fd; (fd = accept4(server, NULL, NULL, SOCK_NONBLOCK)) >= 0;) on_connect(poller, fd);
        }
        for (int batch = 0; batch < 64 && timers && heap[0].due <= now_ns(); batch++) on_timer(pop());
    }
    return fclose(truth);
}
