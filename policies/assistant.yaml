# An assistant for weather, flights and dates, whose plain requests are answered with a call and no model. Try:
#   reach route --policy policies/assistant.yaml "明天北京天气怎么样？"
version: 1

routes:
  - name: openai
    kind: llm
    upstream: https://api.openai.com
    plugins: {router: true}

tools:                                # all run inside the agent
  get_weather:
    effect: read
    description: The weather in a city on a day.
    parameters:
      type: object
      required: [city, day]
      properties:
        city: {type: string}
        day: &day_schema {type: string, description: "today, tomorrow, day after tomorrow or YYYY-MM-DD"}
    plugins:
      router:
        rules:
          - keywords: [weather, forecast, temperature, rain, raining, snow, snowing, sunny, windy,
                       how hot, how cold, how warm, it hot, it cold, it warm,      # "hot" alone has other meanings
                       天气, 气温, 温度, 下雨, 下雪, 有雨, 多少度, 几度, 冷, 热]
            ignore: [in, at, for, like, will, be, going to, looking, outside, report, "'s",
                     预报, 情况, 会不会, 会, 在, 冷不冷, 热不热]
            arguments:
              city:
                values: &cities       # each value, and other phrases for it
                  Beijing: [北京]
                  Shanghai: [上海]
                  Guangzhou: [广州]
                  Shenzhen: [深圳]
                  Chengdu: [成都]
                  Hangzhou: [杭州]
                  Hong Kong: [香港]
                  Tokyo: [东京]
                  Singapore: [新加坡]
                  Sydney: [悉尼]
                  London: [伦敦]
                  Paris: [巴黎]
                  Berlin: [柏林]
                  New York: [NYC, New York City, 纽约]
                  San Francisco: [SF, 旧金山]
                  Los Angeles: [LA, 洛杉矶]
              day:
                patterns: &day_patterns ["{values}", '(?:on )?(\d{4}-\d\d-\d\d)']
                values: &days
                  today: [now, right now, current, currently, 今天, 今日, 现在]
                  tomorrow: [明天, 明日]
                  day after tomorrow: [后天]
                default: today        # only in a conversation's first request

  search_flights:
    effect: read
    description: Flights from one city to another on a day.
    parameters:
      type: object
      required: [origin, destination, day]
      properties: {origin: {type: string}, destination: {type: string}, day: *day_schema}
    plugins:
      router:
        rules:
          - keywords: [flight, flights, 航班, 机票, 飞机]
            ignore: [for, search, list, available, which, leaving, "'s", 搜索, 搜, 找, 从]
            arguments:
              origin: {patterns: ["from {values}", "{values}(?= to |到|飞|去|至)"], values: *cities}
              destination: {patterns: ["to {values}", "(?:到|飞往|飞|去|至){values}"], values: *cities}
              day: {patterns: *day_patterns, values: *days}

  get_date:
    effect: read
    description: The date and the day of the week.
    parameters: {type: object, required: [day], properties: {day: *day_schema}}
    plugins:
      router:
        rules:
          - keywords: [the date, "'s date", what date, what day, which day, day of the week,
                       几号, 几月几号, 几月几日, 日期, 星期几, 周几, 礼拜几]
            ignore: [of the week, will, be, "'s"]
            arguments:
              day: {patterns: *day_patterns, values: *days, default: today}

  book_flight:                        # a write is always the model's to ask for
    effect: write
    description: Book a seat on a flight.
    parameters: {type: object, required: [flight], properties: {flight: {type: string}}}
